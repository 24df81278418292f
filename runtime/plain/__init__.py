"""Steps in plain torch on whole tensors: to differentiate, to find a NaN, and to export."""
