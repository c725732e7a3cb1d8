"""Users' files as typed tables, and the choice of their columns."""
