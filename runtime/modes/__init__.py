"""Other ways to take or watch a step."""
