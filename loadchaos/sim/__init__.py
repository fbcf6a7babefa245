"""A simulated LLM server, with faults to find and healthy variants that must not be blamed."""
