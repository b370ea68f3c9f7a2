"""HTTP only: listening, framing, deadlines and the drain. Knows no model and no key."""
