// nanobind's own library, compiled from where pip put it: setuptools takes only sources inside the project.
#include <nb_combined.cpp>
