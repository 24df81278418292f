"""Turn the IR into source text. What differs between back ends is in `backends`."""
