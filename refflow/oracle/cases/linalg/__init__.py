"""Cases for linear algebra."""
