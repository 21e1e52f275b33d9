#pragma once

#include "doctor/rules/diagnosis.hpp"

namespace headrace::cli {

/// The verdicts, the first thing to fix, the findings and the topology, for people.
void print_diagnosis(const diagnose::Facts& facts, const diagnose::Diagnosis& diagnosis);

void print_diagnosis_json(const diagnose::Facts& facts, const diagnose::Diagnosis& diagnosis);

}  // namespace headrace::cli
