"""The KARMA kernel family: choosing a member, and solving for its coefficients."""
