"""What plugins see: the data, the geometry, the models, and the protocols between them and the harness."""
