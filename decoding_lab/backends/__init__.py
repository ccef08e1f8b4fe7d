"""What answers a request: the built-in engine, vLLM in this process, or a server."""
