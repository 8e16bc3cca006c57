"""What all processes need of their machine: threads, process trees and installed packages."""
