"""How a float32 model fares in a narrower format, and what to keep in float32."""
