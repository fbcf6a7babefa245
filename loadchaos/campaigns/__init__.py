"""Which rounds a run is made of, and the wiring of the target, the workers, the judge and the record."""
