"""A request's images: fetched, and put in the one form that guard and worker both get."""
