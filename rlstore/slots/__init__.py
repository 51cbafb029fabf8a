"""Which slots hold items, in what order those came, and which slots a write gets."""
