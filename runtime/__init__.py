"""The runtime: kernel cache, flat buffers, launchers and the optimizer."""
