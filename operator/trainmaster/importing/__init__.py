"""Translates other trainers' configs into TrainingJobs."""
