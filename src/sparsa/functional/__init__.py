"""Public operations: each checks its arguments, unwraps them, calls a kernel and wraps the result."""
