"""Finite volumes around a grid's nodes, by which an equation conserves what passes its walls."""
