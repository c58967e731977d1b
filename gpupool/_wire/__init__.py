"""What crosses between processes: frames, pickles, the script's namespace and shared memory."""
