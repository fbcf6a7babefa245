"""A simulated LLM server, with faults to find and healthy oddities that must not be blamed."""
