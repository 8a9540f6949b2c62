"""How good a super-resolved image is."""
