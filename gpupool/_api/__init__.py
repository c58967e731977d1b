"""The public faces: Pool, the executor, Process and the context. They check arguments and hold no logic."""
