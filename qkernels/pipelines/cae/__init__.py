"""The autoencoder of brain scans: preparing, training, encoding and search by example."""
