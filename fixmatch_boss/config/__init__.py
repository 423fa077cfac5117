"""Settings, recipes and the class prior."""
