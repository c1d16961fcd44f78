"""The worker: it finds work, runs functions under their leases, and watches its own health."""
