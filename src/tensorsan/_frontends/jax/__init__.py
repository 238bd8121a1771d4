"""The frontend for JAX. It records every primitive of a call, also those inside jit and control flow."""
