"""Write the graph, before it is cut into stages, as readable torch on whole tensors."""
