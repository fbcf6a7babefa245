"""Recipes, and the ops that follow from a recipe, a seed and an index. No I/O."""
