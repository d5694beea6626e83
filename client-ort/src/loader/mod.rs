//! How a program's calls get here: the exported symbols, and the table that they lead to.

mod exports;
mod locate;
mod table;
mod trampolines;
mod watch;
