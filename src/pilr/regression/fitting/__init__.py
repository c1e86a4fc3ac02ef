"""From checked readings to a result: in the free values where the problem allows, and else under the norm."""
