//! One binary for the tests that need no process of their own, since linking is slow.

mod arrays;
mod bad_input;
mod compiler_messages;
mod conformance;
mod devices;
mod elements;
mod every_schedule;
mod faults;
mod layers;
mod meeting_paths;
mod numbers;
mod one_caller_groups;
mod operators;
mod own_plans;
mod parts;
mod plan_files;
mod properties;
mod random_plan;
mod random_programs;
mod records;
mod schedules;
mod shapes;
mod statistics;
mod stored;
mod synthesis;
mod world;
