"""`optimizer.state`: allocating, converting, saving and loading it."""
