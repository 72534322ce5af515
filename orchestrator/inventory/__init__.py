"""Files to a Cluster and its Job."""
