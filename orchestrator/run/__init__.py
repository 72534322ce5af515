"""A run's life (launch, follow, stop, restart), its records and its logs."""
