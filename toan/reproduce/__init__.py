"""The papers' accuracy tables: their published figures, and training and testing their rows."""
