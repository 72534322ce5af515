"""RDMA through ctypes and libibverbs alone."""

# What another Python needs in order to import `queues`.
SHIPPED = ("convert", "frozen", "protocol", "protocol.commands", "protocol.verbs", "verbs.structs", "verbs.queues")
