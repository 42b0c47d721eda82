"""Safe readers of other projects' weights, and the transfer of weights into a new network."""
