"""One folder for each topic. A topic keeps its pure checks beside the trials that act for them."""
