"""The parts that an exported file is made of."""
