#!/usr/bin/env node
import { runBundle } from "./program.ts";

runBundle();
