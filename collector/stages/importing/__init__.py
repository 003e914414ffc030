"""What every `collector import` shares: ids, destinations, and the log of what was sent."""
