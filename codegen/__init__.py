"""The compiler: equations, to IR, to stages, to source text."""
