"""What servers send, read into plain data. No I/O."""
