"""The actor's side: recording, the byte budget, and sending."""
