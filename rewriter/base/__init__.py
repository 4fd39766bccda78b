"""What every package needs: errors, atomic files and progress."""
