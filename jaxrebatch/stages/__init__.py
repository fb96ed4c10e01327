"""Plans: the stage contract, and one module for each family of stages."""
