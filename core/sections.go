package core

import (
	"depickle/core/checkpoint"
	"depickle/core/internal/compare"
	"depickle/core/internal/export"
	"depickle/core/internal/ghost"
	"depickle/core/internal/lora"
	"depickle/core/internal/model"
	"depickle/core/internal/resume"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/option"
)

// The types that a report's sections are made of, for those who render one.
//
//nolint:revive // Each is documented where it is defined.
type (
	TensorForm      = compare.Form
	CompareGroup    = compare.Group
	CompareLayer    = compare.Layer
	CompareReport   = compare.Report
	ComparedSetting = compare.Setting
	ComparedTensor  = compare.Tensor

	Alternative = export.Alternative
	PlanChange  = model.Change
	Proof       = model.Check
	OutputFile  = export.File
	Plan        = export.Plan

	GhostBars    = ghost.Bars
	GhostHeatMap = ghost.HeatMap
	GhostHistory = ghost.History
	GhostNaming  = ghost.Naming
	GhostParam   = ghost.Param
	GhostPoint   = ghost.Point
	GhostReport  = ghost.Report
	GhostVerdict = ghost.Verdict

	LoRAContents = lora.Contents
	LoRAHeatMap  = lora.HeatMap
	LoRAInput    = lora.Input
	LoRAMatch    = lora.Match
	LoRAModule   = lora.Module
	LoRAReport   = lora.Report
	LoRARole     = lora.Role

	ResumeFigure   = resume.Figure
	ResumeMode     = resume.Mode
	ResumePart     = resume.Part
	ResumePartName = resume.PartName
	ResumeReport   = resume.Report
	ResumeStatus   = resume.Status

	DType       = tensor.DType
	Shape       = tensor.Shape
	NamedTensor = tensor.Named
)

// The values of those types.
const (
	TensorEqual    = compare.Equal
	TensorOnlyInA  = compare.OnlyInA
	TensorOnlyInB  = compare.OnlyInB
	TensorReshaped = compare.Reshaped
	TensorRetyped  = compare.Retyped
	TensorUnread   = compare.Unread

	GhostError    = ghost.Error
	GhostFail     = ghost.Fail
	GhostInferred = ghost.Inferred
	GhostPass     = ghost.Pass
	GhostRecorded = ghost.Recorded
	GhostSkip     = ghost.Skip
	GhostUnnamed  = ghost.Unnamed
	GhostWarn     = ghost.Warn

	LoRARoleAdapter = lora.RoleAdapter
	LoRARoleFull    = lora.RoleFull
	LoRARoleNone    = lora.RoleNone

	ResumeMissing = resume.Missing
	ResumeNotRead = resume.NotRead
	ResumePresent = resume.Present

	BF16 = tensor.BF16
	F16  = tensor.F16
	F32  = tensor.F32
	F64  = tensor.F64
)

// GhostApplies reports whether a checkpoint has optimizer state to judge. It reads nothing.
func GhostApplies(c *checkpoint.Checkpoint) bool { return train.HasOptimizer(c) }

// GhostDefaults returns the thresholds that apply unless others are given.
func GhostDefaults() ghost.Thresholds { return ghost.ThresholdsOf(option.Options{}) }

// ResumeApplies reports whether a checkpoint has any of what a run resumes from.
func ResumeApplies(c *checkpoint.Checkpoint) bool { return resume.Applies(c) }

// IdentifyLoRA says whether a checkpoint is an adapter, holds one, or has none.
func IdentifyLoRA(c *checkpoint.Checkpoint) LoRAContents { return lora.Identify(c) }
