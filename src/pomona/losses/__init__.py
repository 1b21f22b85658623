"""Box losses, label assigners and detection losses."""
