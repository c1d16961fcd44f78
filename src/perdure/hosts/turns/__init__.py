"""Running an instance one turn at a time, for the hosts that store its state as text: Rivet, and Inngest's relays."""
