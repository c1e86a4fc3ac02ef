"""The edges of the domain: corners, outflows, initial values, and finite volumes on walls."""
