"""Starting processes: the forkservers, device placement, and what a child does before it runs user code."""
