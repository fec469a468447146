"""Plots and pictures. Only this folder imports matplotlib, and a run does not import it unless it draws."""
