"""Detection losses. A family says which one its head learns from, and with which gains."""
