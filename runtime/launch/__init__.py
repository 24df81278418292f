"""What launches need: batches of parameters, their tables, and an order."""
